"""A script's classes and functions share its globals, wherever they run."""

import pytest

from support.processes import run_script

SCRIPT = """
import asyncio, concurrent.futures, dataclasses, enum, multiprocessing, mldev

VOCABULARY, THRESHOLD, seen = {}, 1, []

@dataclasses.dataclass
class Text:
    word: str
    def number(self):
        return VOCABULARY.get(self.word, 0)

@dataclasses.dataclass
class Score:
    value: int
    def is_high(self):
        seen.append(self.value)
        return self.value > THRESHOLD

class Verdict(enum.Enum):
    GOOD = 1

class Unknown(Exception):
    def limit(self):
        return THRESHOLD

def scorer(base):
    def score(texts):
        if not VOCABULARY.get("set up") == base:
            VOCABULARY.update({"set up": base, "one": base + 1})
        if not all(text.number() for text in texts):
            raise Unknown
        return [(Score(text.number()), Verdict.GOOD) for text in texts]
    return score

class Threads(concurrent.futures.Executor):
    submit = concurrent.futures.ThreadPoolExecutor(1).submit

def pool(method):
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method))

async def main(executor):
    global THRESHOLD
    models = [mldev.batch(scorer(base), executor=executor) for base in (10, 20)]
    results = [await model(Text("one")) for model in models * 2]
    (error,) = await asyncio.gather(models[0](Text("two")), return_exceptions=True)
    THRESHOLD = 15
    print([score.is_high() for score, _ in results], seen, error.limit())
    print(type(error) is Unknown, results[0] == (Score(11), Verdict.GOOD))

if __name__ == "__main__":
    asyncio.run(main(EXECUTOR))
"""


@pytest.mark.parametrize(
    "executor", ["None", "'process'", "pool('spawn')", "pool('fork')", "Threads()"]
)
def test_results_are_those_of_a_thread_and_the_scripts_classes_stay_whole(tmp_path, executor):
    printed, errors = run_script(tmp_path, SCRIPT.replace("EXECUTOR", executor))
    assert printed == "[False, True, False, True] [11, 21, 11, 21] 15\nTrue True\n", errors


CLOSURES = """
import asyncio, mldev

call = mldev.batch(lambda functions: [each() for each in functions], executor="process")

async def main():
    global number
    for number in range(12):
        print(await call(lambda: number), await call(eval("lambda: k", {"k": number})))

asyncio.run(main())
"""


def test_a_lambda_among_the_items_brings_its_present_values(tmp_path):
    printed, errors = run_script(tmp_path, CLOSURES)
    assert printed == "".join(f"{number} {number}\n" for number in range(12)), errors


ONE_CLASS = """
import asyncio, concurrent.futures, multiprocessing, mldev

class Scaler:
    def __call__(self, numbers):
        return [FACTOR * number for number in numbers]

async def main(executor):
    global FACTOR
    models = []
    for FACTOR in (2, 3):
        models.append(mldev.batch(Scaler(), executor=executor))
        await models[-1](0)
    print([await model(10) for model in models * 2])

if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        asyncio.run(main(pool))
"""


def test_two_models_of_one_class_on_one_worker_keep_their_own_globals(tmp_path):
    printed, errors = run_script(tmp_path, ONE_CLASS)
    assert printed == "[20, 30, 20, 30]\n", errors
