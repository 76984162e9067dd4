// What buzzactors needs of OpenCode and cannot get from its configuration.
const MODE = "ask-first";
// An `opencode run` in the agent's shell inherits this plugin, and its output is not ours.
const SPEAKS_ACP = process.argv.includes("acp");

export const Buzzactors = async ({ client }) => {
  const asking = new Set();

  // OpenCode reports a session's cost only after a turn, too late for a budget to stop it.
  async function reportCost(sessionId) {
    const { data: messages } = await client.session.messages({ path: { id: sessionId } });
    if (!messages) return;
    const amount = messages.reduce((sum, { info }) => sum + (info.cost ?? 0), 0);
    const update = { sessionUpdate: "usage_update", cost: { amount, currency: "USD" } };
    const report = { jsonrpc: "2.0", method: "session/update", params: { sessionId, update } };
    process.stdout.write(`${JSON.stringify(report)}\n`);
  }

  return {
    // The mode is safe only with this plugin, so it is offered only if the plugin has loaded.
    config: async ({ agent }) => {
      if (agent?.[MODE]) agent[MODE].disable = false;
    },
    "chat.params": async ({ sessionID, agent }) => {
      if (agent === MODE) asking.add(sessionID);
      // A title is made beside the turn, so its report could come out of order.
      if (SPEAKS_ACP && agent !== "title") await reportCost(sessionID);
    },
    "chat.message": async ({ sessionID }) => {
      asking.delete(sessionID);
    },
    // OpenCode asks about the programs in a command, so `> file`, which has none, would run unasked.
    "tool.execute.before": async ({ tool, sessionID }, { args }) => {
      if (tool === "bash" && asking.has(sessionID)) args.command = `true\n${args.command}`;
    },
  };
};
