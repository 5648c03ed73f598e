"""The OpenAPI document, generated from the schemas and the configured limits."""

from importlib.metadata import version
from typing import Any

import msgspec

from fastsess.serving.config import ServerConfig
from fastsess.serving.schemas import ErrorResponse, HealthResponse, RankingResponse, RecommendBody, SimilarBody

_RANKING_ERRORS = {
    "400": "The body is not JSON",
    "408": "The body did not arrive in time",
    "413": "The body exceeds max_body_bytes",
    "422": "An argument is invalid for this model, or exceeds a limit",
    "503": "The queue has reached max_queue_length",
}


def build_openapi_document(config: ServerConfig) -> dict[str, Any]:
    (recommend, similar, ranking, health, error), schemas = msgspec.json.schema_components(
        [RecommendBody, SimilarBody, RankingResponse, HealthResponse, ErrorResponse],
        ref_template="#/components/schemas/{name}",
    )
    limits = config.limits
    for name, rows, example in (("RecommendBody", "sessions", [["a", "b"]]), ("SimilarBody", "items", ["a"])):
        properties = schemas[name]["properties"]
        properties["k"] = {"type": ["integer", "null"], "minimum": 1, "maximum": limits.max_k}
        properties["k"]["default"] = min(20, limits.max_k)
        properties[rows]["maxItems"] = limits.max_sessions
        schemas[name]["examples"] = [{rows: example}]
    schemas["RecommendBody"]["properties"]["sessions"]["items"]["maxItems"] = limits.max_clicks

    def describe_body(description: str, schema: Any, media_type: str = "application/json") -> dict[str, Any]:
        return {"description": description, "content": {media_type: {"schema": schema}}}

    def describe_operation(summary: str, responses: dict[str, Any], is_public: bool = False) -> dict[str, Any]:
        if is_public or config.api_key is None:
            return {"summary": summary, "responses": responses}
        responses = responses | {"401": describe_body("The API key is missing or incorrect", error)}
        return {"summary": summary, "responses": responses, "security": [{"apiKey": []}]}

    ranking_responses = {"200": describe_body("Items in descending order of score", ranking)}
    ranking_responses |= {status: describe_body(text, error) for status, text in _RANKING_ERRORS.items()}
    paths = {
        path: {
            "post": describe_operation(summary, ranking_responses)
            | {"requestBody": describe_body("The arguments", schema) | {"required": True}}
        }
        for path, summary, schema in (("/recommend", "Next items", recommend), ("/similar", "Similar items", similar))
    }
    paths["/health"] = {"get": describe_operation("Status", {"200": describe_body("Ready", health)}, is_public=True)}
    metrics = describe_body("Prometheus text format", {"type": "string"}, "text/plain")
    paths["/metrics"] = {"get": describe_operation("Totals of all workers", {"200": metrics})}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fastsess", "version": version("fastsess")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
    }
