"""The base class of passes that have options."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch.fx import Graph

from disthooks.context import PassContext


@dataclass(frozen=True)
class Pass(ABC):
    """Subclass it as a frozen dataclass. The fields are the options of the pipeline text.

    `name` is the class's name in snake case, unless the class sets it.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    @abstractmethod
    def apply(self, graph: Graph, ctx: PassContext) -> None:
        """Change `graph` in place."""
