"""The name under which earlier pickles of checkpointed modules find their maker."""

from ..modules.hooks import new_hooked

_new_hooked = new_hooked
