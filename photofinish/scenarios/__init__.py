"""What photofinish can measure. Each scenario is a package, and none imports another."""
