"""A web app whose callers each spend their own tenant's budget.

    uvicorn examples.fastapi_app:app

Give it a budgetguard.toml with caps under [tenants."*"], and API_KEYS as JSON from key to tenant.
"""

import json
import os
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

import budgetguard
from budgetguard import AsyncOpenAI

app = FastAPI()
client = AsyncOpenAI()
tenants_by_key = json.loads(os.environ["API_KEYS"])


def authenticate(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    """The tenant comes from the app's own authentication, never from the request's body."""
    if tenant := tenants_by_key.get(credentials.credentials):
        return tenant
    raise HTTPException(401)


Tenant = Annotated[str, Depends(authenticate)]
Question = Annotated[str, Body(embed=True)]


@app.exception_handler(budgetguard.Refused)
def refused(request, refusal: budgetguard.Refused) -> JSONResponse:
    """Not 429, which clients retry. The refusal's own text stays inside: it can name the service's budget."""
    status = {"BudgetExceeded": 402, "LedgerUnavailable": 503}.get(kind := type(refusal).__name__, 403)
    seconds = refusal.resets_at and (refusal.resets_at - datetime.now(UTC)).total_seconds()
    return JSONResponse({"error": kind}, status, {"retry-after": str(int(seconds) + 1)} if seconds else {})


async def complete(tenant: str, question: str, *, stream: bool):
    async with budgetguard.task("ask", tenant=tenant, cap="$0.50"):
        messages = [{"role": "user", "content": question}]
        return await client.chat.completions.create(model="gpt-4o-mini", messages=messages, stream=stream)


@app.post("/ask")
async def ask(tenant: Tenant, question: Question):
    return {"answer": (await complete(tenant, question, stream=False)).choices[0].message.content}


@app.post("/stream")
async def stream(tenant: Tenant, question: Question):
    chunks = await complete(
        tenant, question, stream=True
    )  # before the response starts, so a refusal has a status

    async def events():
        try:
            async with chunks:
                async for chunk in chunks:
                    yield f"data: {json.dumps(chunk.choices[0].delta.content or '')}\n\n"
        except budgetguard.Refused as refusal:  # cut for lack of money, or cancelled
            yield f"event: refused\ndata: {type(refusal).__name__}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
