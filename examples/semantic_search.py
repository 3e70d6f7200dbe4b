"""Find the lines nearest in meaning to a question.

python examples/semantic_search.py "What do bees collect?" [LINES.txt]
"""

import sys
from pathlib import Path

import graphrt as rt

LINES = [
    "The tide is pulled mostly by the moon.",
    "Workers fly from flower to flower, gathering nectar for the hive.",
    "A sonnet has fourteen lines.",
    "Bread rises because yeast gives off carbon dioxide.",
    "The first underground railway opened in London in 1863.",
]

question, *file = sys.argv[1:]
lines = Path(file[0]).read_text(encoding="utf-8-sig").splitlines() if file else LINES

model = rt.load("sentence-transformers/all-MiniLM-L6-v2")
cosines = model.embed(lines, normalize=True) @ model.embed(question, normalize=True)
for index in cosines.argsort()[::-1][:3]:
    print(f"{cosines[index]:.2f}  {lines[index]}")
