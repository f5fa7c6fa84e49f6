"""Paid things other than model calls, and the operator's means to resolve what is open."""
