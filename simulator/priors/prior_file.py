"""From the text of a bilby prior file to its priors.

bilby evaluates the text, so it reads only a file that the user has named. The copy in a result or a campaign, and a
file named in an event table, are untrusted: an interpreter evaluates only numbers, arithmetic and bilby's priors.
"""

import ast
import math
import operator
from typing import Any

import numpy as np
from bilby.core import prior as core
from bilby.gw import prior as gw

from chirpsift.errors import InputError
from chirpsift.simulator.priors.prior_text import PriorText

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan, "e": math.e, "Planck15": "Planck15"}
_MAX_INTEGER = 1_000_000  # larger literals become floats, so that a count such as num_interp cannot exhaust memory
_FUNCTIONS = "array float64 log log10 exp sqrt sin cos arcsin arccos deg2rad radians"
_PRIORS = """Uniform LogUniform SymmetricLogUniform PowerLaw Sine Cosine DeltaFunction Constraint Gaussian Normal
TruncatedGaussian TruncatedNormal HalfGaussian HalfNormal LogNormal LogGaussian Exponential StudentT Beta Logistic
Cauchy Lorentzian Gamma ChiSquared Triangular Interped UniformInComponentsChirpMass UniformInComponentsMassRatio
UniformComovingVolume UniformSourceFrame AlignedSpin"""
_ALLOWED_CALLABLES = {name: getattr(np, name) for name in _FUNCTIONS.split()}
_ALLOWED_CALLABLES |= {name: getattr(core, name, None) or getattr(gw, name) for name in _PRIORS.split()}


def read_priors(file: PriorText) -> dict[str, core.Prior]:
    priors = {}
    for line_number, line in enumerate(file.text.splitlines(), 1):
        name, _, text = (part.strip() for part in line.split("#")[0].partition("="))
        if not (name or text):
            continue
        try:
            if not (name and text):
                raise ValueError("it is not of the form NAME = PRIOR")
            # bilby cannot read an empty list of arguments, nor the NumPy scalars in the files that it writes.
            use_bilby = file.trusted and not text.replace(" ", "").endswith("()") and "np.float64(" not in text
            prior = priors[name] = core.PriorDict({name: text}).get(name) if use_bilby else _evaluate_restricted(text)
        except Exception as error:  # a prior's constructor may raise any exception
            remedy = "" if file.trusted else " If you trust it, name the original file with --prior."
            raise InputError(
                f"{file.origin} cannot be read as a bilby prior file, at line {line_number}: {error}.{remedy}"
            ) from None
        if not isinstance(prior, core.Prior) or isinstance(prior, core.JointPrior) or hasattr(prior, "condition_func"):
            raise InputError(f"{file.origin}: {name} must be a number, a constraint or an independent prior.")
    return priors


def _evaluate_restricted(text: str) -> Any:
    # Backslashes occur only in LaTeX labels, where they are not escape sequences.
    value = _evaluate_node(ast.parse(text.replace("\\", "\\\\"), mode="eval").body)
    return core.DeltaFunction(float(value)) if isinstance(value, int | float) else value


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bool() | str() | None):
            return node.value
        case ast.Constant(value=int(number)) if number <= _MAX_INTEGER:
            return number
        case ast.Constant(value=int(number) | float(number)):
            return float(number)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate_node(item) for item in items]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](float(_evaluate_node(operand)))
        case ast.BinOp(op=op, left=left, right=right) if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](float(_evaluate_node(left)), float(_evaluate_node(right)))
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _ALLOWED_CALLABLES:
            return _ALLOWED_CALLABLES[name](
                *map(_evaluate_node, node.args),
                **{str(keyword.arg): _evaluate_node(keyword.value) for keyword in node.keywords},
            )
    raise ValueError(f"{ast.unparse(node)[:80]} is more than a stored prior may hold, or one that a table names")
