"""The norms of the tensors that one rank has given to one sum."""

from dataclasses import dataclass, field

from comms.watch.totals import FIRST_OPTIMIZER_STEP, Site


@dataclass(slots=True)
class Norms:
    site: Site
    names: tuple[str, ...]  # of each tensor's parameter, or none
    numel: int
    is_half: bool  # in float16
    step: int  # as `Steps` numbers it
    counts: dict[str, int]  # by group: the sums that this rank had started, with this one
    values: list[float] = field(default_factory=list)

    @property
    def group(self) -> str:
        return str(self.site.about["group"])

    def what(self, place: int) -> str:
        """Names one of the tensors."""
        if self.names:
            return f"the gradient of {self.names[place]}"
        about = self.site.about
        source = f" at {about['source']}" if about["source"] else ""
        return f"the input of {about['kind']} on {about['group_name']!r}{source}"


def optimizer_step(step: int) -> int:
    """The step as a training log counts it: from 1, by an optimizer's steps."""
    return step // FIRST_OPTIMIZER_STEP + 1
