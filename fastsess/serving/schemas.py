"""Request and response bodies. They define both the validation and the OpenAPI document."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType, structs

from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.inference.recommendations import Recommendations
from fastsess.inference.requests import RankingRequest, build_recommend_request, build_similar_request
from fastsess.serving.config import Limits

Id = str | int
PositiveInteger = Annotated[int, Meta(ge=1)]
AttributeValues = dict[str, str | int | bool | list[str | int | bool]]
AttributeFilter = AttributeValues | list[AttributeValues | None] | None


class RankingBody(Struct, kw_only=True, forbid_unknown_fields=True):
    # `allow` and `deny` must be lists here: in Python, a string would name a file.
    k: PositiveInteger | None = None
    allow: list[Id] | None = None
    deny: list[Id] | None = None
    cold: bool = False
    where: AttributeFilter = None
    where_not: AttributeFilter = None
    max_per: dict[str, PositiveInteger] | None = None
    candidates: list[list[Id] | None] | None = None

    @property
    def row_count(self) -> int:
        raise NotImplementedError

    def build_request(self, model: FittedModel) -> RankingRequest:
        raise NotImplementedError

    def apply_limits(self, limits: Limits) -> None:
        """Raise `InputError` if a limit is exceeded, and set the default `k`."""
        self.k = self.k or min(20, limits.max_k)
        _check_limit("k", self.k, "max_k", limits)
        _check_limit("the number of sessions or query items", self.row_count, "max_sessions", limits)


class RecommendBody(RankingBody, kw_only=True):
    """The arguments of `Recommender.recommend`."""

    sessions: list[list[Id]]
    times: list[list[float]] | None = None
    exclude_seen: bool = False
    explain: bool = False

    @property
    def row_count(self) -> int:
        return len(self.sessions)

    def build_request(self, model: FittedModel) -> RankingRequest:
        return build_recommend_request(model, **structs.asdict(self))

    def apply_limits(self, limits: Limits) -> None:
        super().apply_limits(limits)
        _check_limit("the length of a session", max(map(len, self.sessions), default=0), "max_clicks", limits)


class SimilarBody(RankingBody, kw_only=True):
    """The arguments of `Recommender.similar`."""

    items: list[Id]

    @property
    def row_count(self) -> int:
        return len(self.items)

    def build_request(self, model: FittedModel) -> RankingRequest:
        return build_similar_request(model, **structs.asdict(self))


class RankingResponse(Struct):
    """One entry per session or query item. `explanations` is present with `explain`."""

    items: list[list[Id]]
    scores: list[list[float]]
    fallback: list[bool]
    explanations: dict[str, list[list[float]]] | UnsetType = UNSET

    @classmethod
    def from_result(cls, result: Recommendations) -> "RankingResponse":
        return cls(result.items, result.scores, result.fallback.tolist(), result.explanations or UNSET)


class HealthResponse(Struct):
    """`generation` counts the models that the server has loaded."""

    status: str
    model: str
    items: int
    generation: int


class ErrorResponse(Struct):
    error: str


def _check_limit(description: str, value: Any, limit_name: str, limits: Limits) -> None:
    if value > (limit := getattr(limits, limit_name)):
        raise InputError(f"{description} is {value}, which exceeds the limit {limit_name}={limit}")
