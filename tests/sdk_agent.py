"""An agent on the official ACP SDK, which validates everything that the client sends."""

import asyncio
import uuid

import acp
from acp import schema


class Agent:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        return schema.InitializeResponse(
            protocol_version=protocol_version,
            agent_info=schema.Implementation(name="sdk", version="1.0"),
            agent_capabilities=schema.AgentCapabilities(load_session=True),
            auth_methods=[schema.AuthMethodAgent(id="token", name="A token")],
        )

    async def authenticate(self, method_id, **_):
        return schema.AuthenticateResponse()

    async def new_session(self, cwd, **_):
        models = [
            schema.SessionConfigSelectOption(value=name, name=name) for name in ("small", "large")
        ]
        option = schema.SessionConfigOptionSelect(
            id="model",
            name="Model",
            category="model",
            type="select",
            current_value="small",
            options=models,
        )
        return schema.NewSessionResponse(session_id=str(uuid.uuid4()), config_options=[option])

    async def load_session(self, cwd, session_id, **_):
        await self.say(session_id, "replayed")

    async def set_config_option(self, config_id, session_id, value, **_):
        return schema.SetSessionConfigOptionResponse(config_options=[])

    async def prompt(self, session_id, prompt, **_):
        answer = await self.client.request_permission(
            session_id=session_id,
            tool_call=schema.ToolCallUpdate(tool_call_id="1"),
            options=[schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once")],
        )
        await self.say(session_id, f"{session_id} {answer.outcome.option_id}")
        return schema.PromptResponse(stop_reason="end_turn")

    async def say(self, session_id, text):
        content = schema.TextContentBlock(type="text", text=text)
        chunk = schema.AgentMessageChunk(session_update="agent_message_chunk", content=content)
        await self.client.session_update(session_id=session_id, update=chunk)


if __name__ == "__main__":
    asyncio.run(acp.run_agent(Agent()))
