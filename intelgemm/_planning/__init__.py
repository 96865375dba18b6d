"""Decides how each shape runs: the cost model, the planner and the tuning file."""
