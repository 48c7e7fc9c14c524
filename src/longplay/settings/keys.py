"""The `--set` keys that several config classes declare: each one's type, default, bounds and description."""

from typing import Annotated, Literal

from pydantic import Field

from longplay.settings.spec import Stage

Width = Annotated[int, Field(default=64, ge=8, le=512, multiple_of=8, description="Size of learned item vectors.")]
EASEMemory = Annotated[
    int, Field(default=256, ge=1, le=65_536, description="Megabytes for EASE's item-by-item matrix.")
]
Candidates = Annotated[int, Field(default=96, ge=8, le=2048, description="Items retrieved to be ranked.")]
History = Annotated[
    int, Field(default=3, ge=1, le=32, description="How many of the latest events are read."), Stage.DATASET
]
Retrieve = Annotated[
    bool,
    Field(default=True, description="Whether candidates are retrieved. If not, the network ranks every item."),
    Stage.DATASET,
]
Search = Annotated[
    Literal["auto", "exact"],
    Field(
        default="auto",
        description="auto: over 65,536 items, lists come through an approximate index. exact: all items are ranked.",
    ),
]

# Optimisation
LearningRate = Annotated[
    float, Field(default=1e-3, gt=0, le=1, description="Adam's learning rate for the agent's network.")
]
Batch = Annotated[int, Field(default=256, ge=2, le=1024, description="The minibatch size, in rows.")]
WeightDecay = Annotated[
    float, Field(default=0.1, ge=0, le=100, description="AdamW's weight decay, or LinUCB's ridge penalty in thousands.")
]
Recipe = Annotated[
    Literal["strong", "paper"],
    Field(default="strong", description="paper: the defaults of the method's paper, with no warm start or retrieval."),
]
WarmStart = Annotated[
    bool, Field(default=True, description="Whether the next response is learned first, by supervision.")
]

# The objective
Discount = Annotated[
    float, Field(default=0.9, ge=0, lt=1, description="The discount factor, gamma, for each step."), Stage.VALUE
]
ActivenessWeight = Annotated[
    Annotated[float, Field(ge=0)] | Literal["auto"],
    Field(
        default="auto",
        description="The weight, beta, of user activeness. It needs timestamps. auto: the mean reward of 12 visits.",
    ),
    Stage.VALUE,
]
Conservatism = Annotated[
    float,
    Field(default=1, ge=0, description="The penalty on items that the log seldom showed. It needs skips."),
    Stage.AGENT,
]

# Exploration and online learning
Optimism = Annotated[float, Field(default=0.1, ge=0, description="The weight of the confidence bound."), Stage.AGENT]
Epsilon = Annotated[
    float,
    Field(default=0.1, ge=0, le=1, description="The probability of selecting an item uniformly at random."),
    Stage.SERVING,
]
Exploration = Annotated[
    Literal["none", "dbgd", "epsilon-greedy", "boltzmann"],
    Field(default="none", description="Online: dbgd, epsilon-greedy, boltzmann or none."),
    Stage.SERVING,
]
MinorMinutes = Annotated[
    float,
    Field(default=30, ge=0, description="Online: the time between minor updates. 0: after each feedback."),
    Stage.SERVING,
]
MajorMinutes = Annotated[
    float, Field(default=60, ge=0, description="Online: the time between major updates. 0: not by time."), Stage.SERVING
]
MajorRequests = Annotated[
    int,
    Field(default=0, ge=0, description="Online: the requests between major updates. 0: not by count."),
    Stage.SERVING,
]
