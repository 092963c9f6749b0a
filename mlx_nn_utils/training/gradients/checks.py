"""What a step has yet to find out about its loss."""

from ...state.boundary import Opaque


class LossChecks(Opaque):
    """The state of the checks of one loss, which chooses no compiled graph."""

    is_trusted = False
