"""implicit_server.py MODEL PORT serves a saved ALS model of implicit's with FastAPI. It stores nothing."""

import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from implicit_model import ImplicitModel
from pydantic import BaseModel


class RecommendRequest(BaseModel):
    """The body of POST /recommend."""

    user: int
    k: int = 10


def create_app(model: ImplicitModel) -> FastAPI:
    """Returns an application that serves `model`'s lists."""
    app = FastAPI()

    # The routes have no return annotations, since FastAPI would validate each response against them.
    @app.post("/recommend")
    async def recommend_items(request: RecommendRequest):
        item_ids, scores = model.recommend_for_user(request.user, request.k)
        pairs = zip(item_ids.tolist(), scores.tolist(), strict=True)
        return {"items": [{"item": item_id, "score": score} for item_id, score in pairs]}

    @app.get("/health")
    async def get_health():
        return {}

    return app


def main() -> None:
    """Serves until the process is terminated."""
    model = ImplicitModel.load(Path(sys.argv[1]))
    model.recommender.num_threads = 1  # one list is too little work to parallelise
    uvicorn.run(create_app(model), port=int(sys.argv[2]), log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
