"""Sweeps on Ray: it places an agent on each GPU or node, and agents measure whole groups."""
