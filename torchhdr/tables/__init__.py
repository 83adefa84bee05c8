"""Reading and writing tables, and inferring what their columns hold."""
