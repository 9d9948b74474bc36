"""Tables, charts and exports, made from run folders alone."""
