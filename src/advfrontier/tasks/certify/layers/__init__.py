"""A model as linear maps, ReLUs and curves: reading it from the captured graph, operator by operator."""
