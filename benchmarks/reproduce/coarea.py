"""The co-area paper's tables and figures that need no flow, cheapest first."""

from benchmarks.reproduce import figures, tables

STEPS = [
    figures.figure_1,
    tables.table_1,
    tables.table_2,
    tables.table_3,
    figures.figure_2,
    figures.figure_3,
    figures.figure_4,
    figures.figure_6,
    tables.burgers,
    tables.table_4,
    tables.table_5,
    figures.figure_5,
]
