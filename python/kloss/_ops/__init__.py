"""From a public function's arguments to PyTorch's operators and autograd."""
