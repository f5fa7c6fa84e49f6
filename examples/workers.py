"""Worker processes that join one task and share its cap. It needs OPENAI_API_KEY, and spends half a cent."""

import contextlib
import itertools
import multiprocessing

import budgetguard
from budgetguard import OpenAI


def work(task_id, name):
    client = OpenAI()
    with (
        budgetguard.task(id=task_id),
        budgetguard.task(name),
        contextlib.suppress(budgetguard.BudgetExceeded),
    ):
        for page in itertools.count():
            messages = [{"role": "user", "content": f"Suggest a title for page {page}."}]
            client.chat.completions.create(model="gpt-4o-mini", messages=messages, max_completion_tokens=200)


if __name__ == "__main__":
    with budgetguard.task("titles", cap="$0.005") as job:
        workers = [multiprocessing.Process(target=work, args=(job.id, f"worker {n}")) for n in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    for child in budgetguard.trace(job.id).children:
        print(child.name, "spent", child.balance.spent)
    print("spent", job.balance().spent, "of", job.balance().cap)
