"""Everything that imports PyTorch: `burnish.compile` and what it is made of."""
