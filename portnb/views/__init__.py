"""What the user sees: the report as HTML and text, the panel and the graph."""
