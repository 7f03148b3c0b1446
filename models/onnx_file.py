"""A user's own `.onnx` file. Its baseline is ONNX Runtime in FP32."""

import dataclasses

import onnx_ir as ir

from photofinish import InputError, Model, ModelRequest, register_model
from photofinish.datasets.labels import named_classes
from photofinish.errors import one_line
from photofinish.loading.adapters import from_inputs
from photofinish.loading.graph_models import OnnxFile
from photofinish.loading.model_files import existing_file, is_onnx_file
from photofinish.loading.onnx_interface import QUANTIZED, data_files, load_graph, stored_tensors

from ._onnx_signature import read_signature

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@register_model(
    "FILE.onnx",
    "an ONNX model, on the backends that read ONNX",
    matches=is_onnx_file,
)
def from_onnx(request: ModelRequest) -> Model:
    path = existing_file(request.name)
    if request.weights:
        raise InputError("an ONNX file holds its own weights; leave out --weights")
    try:
        model = load_graph(path)
        if all(each.is_initializer() for each in model.graph.inputs) or not model.graph.outputs:
            raise ValueError("its graph has no inputs or no outputs")
    except Exception as error:
        raise InputError(
            f"{request.name} is not an ONNX model ({one_line(error, 120)}); export it again"
        ) from error
    tensors = stored_tensors(model)
    operators = [node.op_type for node in ir.traversal.RecursiveGraphIterator(model.graph)]
    if any(map(QUANTIZED.search, operators)) or any(each.dtype in HALF for each in tensors):
        raise InputError(
            f"{request.name} is in 16 or 8 bits already, and a baseline is FP32; give the "
            "original, and this file as a --candidate"
        )
    signature = read_signature(model.graph, request.name, request.inputs)
    interface = signature.interface
    module = OnnxFile(path, data_files(path, tensors), operators, interface, signature.classes)
    shapes = [each for each in request.inputs if each.rpartition("=")[0] not in interface.constants]
    request = dataclasses.replace(request, inputs=tuple(shapes))
    made = from_inputs(module, signature.inputs, request, path.parent)
    classes = named_classes([str(each) for each in signature.classes]) or made.classes
    return dataclasses.replace(
        made, checkpoint=path.name, batch_size=signature.batch_size, classes=classes
    )
