"""Temporary folders, and moving finished work out of them, safe against a kill at any moment.

Uses the standard library alone, since the supervisor clears up after a dead worker with it.
"""
