"""The operators."""

from ._async_operator import AsyncOperator
from ._operator import Operator

__all__ = ["AsyncOperator", "Operator"]
