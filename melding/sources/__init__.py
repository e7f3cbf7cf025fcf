"""Where sub-models come from: draws, summaries and Python functions."""
