"""The graph, its two front ends (expressions and streams), and the planner that fuses it into copies."""
