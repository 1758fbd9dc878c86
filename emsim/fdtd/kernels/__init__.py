"""The update equations, and their traversal on the CPU and on a GPU."""
