"""A graph compiler and runtime that runs BERT-family models on CPUs, without PyTorch."""

from graphrt import ops
from graphrt.errors import Error, GraphError, InputError, ModelError, TruncationWarning
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import interpret
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import architecture
from graphrt.runtime.loader import compile
from graphrt.runtime.program import Program
from graphrt.tasks.classification import Classification
from graphrt.tasks.model import Model, load

__all__ = [
    "Classification",
    "Error",
    "Graph",
    "GraphError",
    "InputError",
    "Model",
    "ModelError",
    "Program",
    "Tensor",
    "TruncationWarning",
    "architecture",
    "compile",
    "interpret",
    "load",
    "ops",
]
