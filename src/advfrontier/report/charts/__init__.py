"""Charts. One Vega-Lite definition gives the interactive form, SVG, PDF and PNG."""
