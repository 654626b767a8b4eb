"""What a report shows of the contextual models, unless it is given other text."""

from typing import NamedTuple


class Showcase(NamedTuple):
    """`uses` hold `word` in two meanings. In `sentence`, `pronoun` stands for `noun`."""

    word: str
    uses: tuple[str, ...]
    sentence: str
    pronoun: str
    noun: str


ENGLISH = Showcase(
    "bank",
    (
        "The bank raised the interest on her loan.",
        "They camped on the north bank of the river.",
        "He asked the bank for money to buy a house.",
        "The village lies on the left bank of the stream.",
        "A large bank bought the company and its debts.",
        "Trees grow along the bank where the water is deep.",
        "She keeps her savings in a bank in the city.",
        "The army crossed the river and climbed the far bank.",
    ),
    # Asimov's second law of robotics.
    "A robot must obey the orders given it by human beings except where such orders would "
    "conflict with the First Law.",
    "it",
    "robot",
)
CHINESE = Showcase(
    "苹果",
    (
        "孩子们在树下捡苹果吃。",
        "苹果推出了更薄的笔记本电脑。",
        "今年雨水多，山上的苹果长得很大。",
        "投资者看好苹果明年的利润。",
        "她把苹果洗干净，放进了盘子里。",
        "苹果在上海又开了一家手机商店。",
        "这筐苹果红红的，闻着很香。",
        "苹果的工程师正在开发新的芯片。",
    ),
    "机器人必须服从人给它的命令，除非这些命令违反第一定律。",
    "它",
    "机",
)
