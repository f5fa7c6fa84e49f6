"""Call a model until a task's cap stops it. It needs OPENAI_API_KEY, and spends a tenth of a cent."""

import budgetguard
from budgetguard import OpenAI  # was: from openai import OpenAI

client = OpenAI()

with budgetguard.task("haiku", cap="$0.001") as job:
    try:
        while True:
            client.chat.completions.create(
                model="gpt-4o-mini", messages=[{"role": "user", "content": "A haiku"}]
            )
    except budgetguard.BudgetExceeded as refusal:
        print(refusal)
    print("spent", job.balance().spent, "of", job.balance().cap)
