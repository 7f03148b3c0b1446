"""The scenario of `photofinish copyout`: FSDP's copy after an all-gather."""
