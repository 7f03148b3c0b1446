"""The scenario for training: one step, under each recipe and divided into its phases."""
