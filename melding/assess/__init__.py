"""Whether to believe a meld: its sensitivity to pooling, conflict, and the cost of shortcuts."""
