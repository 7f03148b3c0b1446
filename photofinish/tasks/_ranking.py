"""The metrics of a ranking, from trec_eval."""

from collections.abc import Mapping

from photofinish.quality.bootstrap import Tally, mean_of

# For each query, `Judgements` has its documents' relevance and `Run` has their scores.
Judgements = Mapping[str, Mapping[str, int]]
Run = Mapping[str, Mapping[str, float]]


def trec_measure(measure: str, judgements: Judgements, run: Run) -> Tally:
    """Tallies a measure such as `recip_rank` over the queries that have a relevant document."""
    import pytrec_eval

    judged = {query: own for query, own in judgements.items() if max(own.values()) > 0}
    found = pytrec_eval.RelevanceEvaluator(judged, {measure}).evaluate(run)
    return mean_of([found[query][measure.replace(".", "_")] for query in judged])
