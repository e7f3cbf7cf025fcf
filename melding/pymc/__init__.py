"""Everything that imports PyMC, so that those who have only draws never wait for it."""
