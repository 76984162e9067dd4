"""Gathers what a session is opened with, from the chat, the config file and the store."""

from collections.abc import Sequence

import attrs

from buzzactors.acp.messages import Ended, Ending, Open, Opened
from buzzactors.actors import ActorDied, Mailbox
from buzzactors.conversation import budget, chat_tools, workspace
from buzzactors.conversation.dependencies import Dependencies
from buzzactors.conversation.options import ChannelOptions
from buzzactors.conversation.turn import AGENT_RESTARTED
from buzzactors.store.records import Entry, Session, chat_of


async def open_session(
    deps: Dependencies, session: Session, work: Sequence[Entry], child: int, caller: Mailbox
) -> Opened | Ended:
    message = work[-1].message
    chat, options = deps.chats[chat_of(session.key)], deps.options
    try:
        cwd = await workspace.prepare(deps, message)
    except workspace.GitFailed as error:
        return Ended(Ending.FAILED, f"its worktree could not be made: {error}")
    setup = await chat.session_setup(message)
    own = options.by_channel.get(message.channel, ChannelOptions())
    system_prompt, private_servers = setup.system_prompt, setup.private_mcp_servers
    if own.system_prompt:
        system_prompt += (f"[Channel Instructions]\n{own.system_prompt}",)
    if chat.policy.attended and not options.no_chat_tools:
        private_servers += (chat_tools.server_for(deps, session.key),)
    setup = attrs.evolve(
        setup,
        system_prompt=system_prompt,
        mcp_servers=setup.mcp_servers + options.mcp_servers,
        private_mcp_servers=private_servers,
        cwd=cwd,
        model=session.model or setup.model or own.model,
        mode=session.mode,
        cost_cap=await budget.cost_cap(deps),
    )
    request = Open(
        session.key,
        child,
        caller,
        setup,
        session.session_id,
        session.wipe,
        session.cut_off,
        starting_mode=session.starting_mode,
        for_guest=not all(entry.message.trusted for entry in work),
    )
    try:
        return await deps.agent.mailbox.ask(request)
    except ActorDied:
        return AGENT_RESTARTED
