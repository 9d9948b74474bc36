"""Adapters for other libraries' attacks. Each keeps its defaults, with as many steps as the budget allows."""
