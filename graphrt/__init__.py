"""A graph compiler and runtime that runs BERT-family models on CPUs, without PyTorch."""

from graphrt import blocks, ops
from graphrt.blocks.checkpoint import Config, Weights
from graphrt.errors import (
    ContextWarning,
    Error,
    GraphError,
    InputError,
    ModelError,
    TruncationWarning,
    UnusedWeightsWarning,
)
from graphrt.explain import inspect
from graphrt.exporting import export
from graphrt.graph.graph import Graph
from graphrt.graph.interpreter import interpret
from graphrt.graph.op import Type, op
from graphrt.graph.tensor import Tensor
from graphrt.models.builder import Tokens, architecture
from graphrt.models.context import Context
from graphrt.ops.kinds import Elementwise, RowOp
from graphrt.runtime.loader import compile
from graphrt.runtime.program import Program
from graphrt.shipping import convert
from graphrt.tasks.answering import Answer
from graphrt.tasks.classification import Classification
from graphrt.tasks.filling import Filling
from graphrt.tasks.model import Model, load
from graphrt.tasks.ranking import Ranked
from graphrt.tasks.tagging import Entity
from graphrt.train import finetune, pretrain

__version__ = "0.2.0"
__all__ = [
    "Answer", "Classification", "Config", "Context", "ContextWarning", "Elementwise", "Entity",
    "Error", "Filling", "Graph", "GraphError", "InputError", "Model", "ModelError", "Program",
    "Ranked", "RowOp", "Tensor", "Tokens", "TruncationWarning", "Type", "UnusedWeightsWarning",
    "Weights", "architecture", "blocks", "compile", "convert", "export", "finetune", "inspect",
    "interpret", "load", "op", "ops", "pretrain",
]  # fmt: skip
