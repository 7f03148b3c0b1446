"""The scenario of `photofinish generate`: a language model's prefill and decode."""
