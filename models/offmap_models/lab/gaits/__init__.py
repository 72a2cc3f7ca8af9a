"""Policies for the control suite's walker, quadruped and humanoid, with their weights."""
