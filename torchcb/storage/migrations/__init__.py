"""Every step that brings what an earlier version stored up to date.

These modules import nothing else of torchcb, so that any layer may call them.
"""
