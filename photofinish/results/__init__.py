"""The result format, its writer, and the statistics and ranking that rows are read with."""
