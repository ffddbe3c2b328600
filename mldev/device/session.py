"""A session: one stream's steps through a model with state."""

from typing import Any, Self

from mldev.core.sessions import SessionState
from mldev.device.deployment import Deployment
from mldev.device.endpoint import Endpoint


class Session(Endpoint):
    """Comes from `model.session()`, and stands wherever a model does: `Op(session, frame)`.

    Its ops run one at a time, in the order of their acceptance. The state moves on only with an op
    that ends `SUCCESS`, and never with an `infer` that is cancelled. Leaving its `with` block
    closes it.
    """

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment, SessionState(deployment.scheduled))
        deployment.sessions.add(self)

    @property
    def model(self) -> Any:
        """The `Model` that it steps through."""
        return self._deployment.model

    @property
    def closed(self) -> bool:
        """Whether it refuses new ops."""
        return self._is_closed

    def reset(self) -> None:
        """Return to the initial state. Raises `StateError` while it has unfinished ops."""
        self._deployment.driver.enter()
        if self._session is None:
            raise self._closed_error()
        self._session.reset()

    def close(self) -> None:
        """Take no more ops, and free the state once the accepted ones have finished."""
        self._close()
        self._deployment.sessions.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session of {self._deployment.info.name!r}: {'closed' if self.closed else 'open'}>"
