"""A run as a DataTree, and tables read from one."""

from melding.results.summary import summary

__all__ = ["summary"]
