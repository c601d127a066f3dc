"""What people are shown: the console, the live view, TensorBoard and the report."""
