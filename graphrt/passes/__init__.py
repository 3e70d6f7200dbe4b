"""Graph to graph, and at last to groups of nodes that each become one kernel.

No pass reads a weight. What depends on constants alone stays in the graph as a recipe, and is
worked out when a program is loaded.
"""
