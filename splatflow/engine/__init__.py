"""Budgets, plans, and running their tasks on threads or on a cluster."""
