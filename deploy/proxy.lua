-- memcached's built-in proxy (1.6.38 or later) in front of three copies of every key:
--   memcached -l 127.0.0.1 -p 22122 -o proxy_config=proxy.lua
--
-- A key has a value only while two copies hold it, and a change is acknowledged once two copies
-- have made it. Each value has a version, which the proxy chooses and every copy stores as the
-- item's CAS value. docs/proxy.md says what each command does, and what remains possible.

-- Each line is one copy. To hold more than a node can, give each copy several nodes of its own.
-- Every proxy must list the same nodes in the same order.
local COPIES = {
    { "192.0.2.1:11211" },
    { "192.0.2.2:11211" },
    { "192.0.2.3:11211" },
}

-- How long the proxy waits for a node. One that is recovering connects, and answers nothing.
local TIMEOUT_S = 1

-- How long copies may differ before the change that is between them counts as abandoned.
local PATIENCE_MS = 1000

-- Nothing below this line is a setting.

---------------------------------------------------------------------------------------------------
-- Versions

-- A version is a generation, followed by random bits that tell two writers' versions apart.
local RANDOM_BITS = 16
local GENERATIONS_PER_MS = 16

-- This bit makes a CAS value a marker: an empty item that is not a value. A marker of generation 0
-- is a placeholder, which reserves the key for `repair`. Any other is a tombstone, which says that
-- the earlier generations were deleted.
local MARKER = 1 << 62
local PLACEHOLDER_TTL_S = 10
local TOMBSTONE_TTL_S = 7 * 24 * 3600

local function generation(version)
    return (version & ~MARKER) >> RANDOM_BITS
end

local function new_version(of_generation)
    return of_generation << RANDOM_BITS | math.random(0, (1 << RANDOM_BITS) - 1)
end

-- A value that owes nothing to the last one starts from the clock, so that a key does not repeat
-- its versions after a delete.
local function fresh_version(view)
    local now = mcp.time_real_millis() * GENERATIONS_PER_MS
    return new_version(math.max(view.last_generation, now) + 1)
end

local function is_value(version)
    return version ~= nil and version & MARKER == 0
end

---------------------------------------------------------------------------------------------------
-- Asking the copies
--
-- `op` is one client's request, and all that the proxy remembers while it serves it.

-- The proxy lets a route send only as many requests as it has declared. These are for each copy.
local PLAIN_REQUESTS = 40
local CONDITIONAL_REQUESTS = 64
-- The most that one attempt sends to a copy, with all that follows if it succeeds.
local ATTEMPT_REQUESTS = 16

local BUSY = "SERVER_ERROR the key is changing too fast; nothing was done\r\n"
local IN_DOUBT = "SERVER_ERROR only one copy made the change; it may or may not take effect\r\n"
local DISAGREED = "SERVER_ERROR no two copies agree; try later, or set or delete the key\r\n"
local BAD_FORMAT = "CLIENT_ERROR bad command line format\r\n"
local UNSUPPORTED = "CLIENT_ERROR the proxy does not support this command or flag\r\n"

-- Ends the request with an error: one of those above, or a copy's own.
local function fail(reply)
    error({ reply = reply })
end

local function has_attempts_left(op)
    return math.max(table.unpack(op.sent)) + ATTEMPT_REQUESTS <= op.limit
end

-- A meta command for the client's key. `Lquorum` exempts its connection from a node's catching up,
-- which would hide and drop copies that this file counts on.
local function command(op, name, arguments, value)
    local line = ("%s %s %s%s Lquorum\r\n"):format(name, op.key, arguments, op.flags.b and " b" or "")
    local request = mcp.request(line, value)
    op.built[#op.built + 1] = request
    return request
end

-- Sends each pair of a copy and a request at once, and returns the replies in the same order.
local function ask_all(op, questions)
    local replies = {}
    for index, question in ipairs(questions) do
        local copy = question[1]
        op.sent[copy] = op.sent[copy] + 1
        replies[index] = op.handles[copy][op.sent[copy]]
        op.context:enqueue(question[2], replies[index])
    end
    op.context:wait_cond(#questions, mcp.WAIT_ANY)
    for index, handle in ipairs(replies) do
        replies[index] = op.context:res_any(handle)
    end
    return replies
end

local function ask(op, copy, request)
    return ask_all(op, { { copy, request } })[1]
end

local function succeeded(reply)
    return reply:ok() and reply:code() == mcp.MCMC_CODE_OK
end

local function ask_each(op, copies, request)
    local questions = {}
    for index, copy in ipairs(copies) do questions[index] = { copy, request } end
    return ask_all(op, questions)
end

-- Returns the replies that were not errors, and fails unless there are two.
local function ask_two_of(op, copies, request)
    local answers, failure = {}, nil
    for _, reply in ipairs(ask_each(op, copies, request)) do
        if reply:ok() then table.insert(answers, reply) else failure = reply end
    end
    if #answers < 2 then fail(failure) end
    return answers
end

local flag_readers = {}

-- The number that a meta reply gives for a flag.
local function number_in(reply, flag)
    flag_readers[flag] = flag_readers[flag] or mcp.res_inspector_new({ t = "flagint", flag = flag })
    return succeeded(reply) and select(2, flag_readers[flag](reply)) or nil
end

-- A global, so that requests keep their places when SIGHUP loads this file again.
QUEUES = QUEUES or {}

-- Runs `work` after all that joined this thread's queue `name` before it. Neighbours in the queue
-- that only read run together.
local function in_turn(op, name, only_reads, work)
    local queue = QUEUES[name] or { joined = 0, finished = 0, last_writer = 0 }
    QUEUES[name] = queue
    local ahead = only_reads and queue.last_writer or queue.joined
    queue.joined = queue.joined + 1
    if not only_reads then queue.last_writer = queue.joined end
    while queue.finished < ahead do
        op.context:sleep(0.0005 * (ahead - queue.finished))
    end
    local is_done, result = pcall(work, op, queue)
    queue.finished = queue.finished + 1
    if queue.finished == queue.joined then QUEUES[name] = nil end
    if not is_done then error(result, 0) end
    return result
end

---------------------------------------------------------------------------------------------------
-- What differs before memcached 1.6.40
--
-- Those releases do not show Lua a value. They can pass one from a reply to a new request, but
-- take it from the connection's buffer. That is right only if the reply came in one packet and
-- nothing followed it, so such replies come one at a time, on a private connection.

local ONE_PACKET_BYTES = 1000

-- This file also runs in the proxy's configuration thread, which has no requests.
local SHOWS_VALUES = mcp.request and mcp.request("mg key\r\n").raw_line ~= nil

-- Release 1.6.38 also withholds a reply that is an error, unless a callback calls it good.
local function show_errors(context, handles)
    local function accept() return mcp.WAIT_OK end
    for _, list in ipairs(handles) do
        for _, handle in ipairs(list) do context:handle_set_cb(handle, accept) end
    end
end

local function words_of(op)
    local words = {}
    if SHOWS_VALUES then
        for word in op.request:raw_line():gmatch("[^ \r]+") do words[#words + 1] = word end
    else
        for index = 1, op.request:ntokens() do words[index] = op.request:token(index) end
    end
    return words
end

-- Like `ask`. On success it also returns what `build`, if given, makes of the reply and its value.
local function ask_for_value(op, copy, request, build)
    if SHOWS_VALUES then
        local reply = ask(op, copy, request)
        if not (build and succeeded(reply)) then return reply end
        return reply, build(reply, reply:raw_string():match("\n(.*)"))
    end
    return table.unpack(in_turn(op, "private connection", false, function()
        local reply = ask(op, #COPIES + copy, request)
        return { reply, build and succeeded(reply) and build(reply, reply) }
    end))
end

-- The proxy's own cache holds nothing but one item a thread, under this key.
local SCRATCH = ("scratch:%x"):format(math.random(0))

-- Turns a counter's value into the reply to `incr`. Where Lua cannot see the value, the proxy's
-- own cache adds zero to it.
local function as_number(reply, value)
    if type(value) == "string" then return value end
    mcp.internal(mcp.request(("set %s 0 0 %d\r\n"):format(SCRATCH, reply:vlen()), value))
    local stored = mcp.internal(mcp.request(("mg %s s\r\n"):format(SCRATCH)))
    if number_in(stored, "s") ~= reply:vlen() then return IN_DOUBT end
    return mcp.internal(mcp.request(("incr %s 0\r\n"):format(SCRATCH)))
end

---------------------------------------------------------------------------------------------------
-- Comparing and repairing the copies

local function probe(op)
    op.probe = op.probe or command(op, "mg", "c s t")
    return op.probe
end

-- Works out what a key holds from the copies' replies to a probe. The view has:
--   answering        the copies that answered
--   versions         each copy's version or marker, if it has one
--   last_generation  the latest among those
--   holders          the copies that hold a value, unless that is one and a tombstone is later
--   newest           the holders' version of the latest generation, or 0
--   current          with two holders, the version that two copies share, or else the newest
--   voters           the copies that hold the current version
--   size_bytes       the current value's size
--   ttl_s            the least time to live among the voters, as one may have missed a touch
local function view_of(replies)
    local view = {
        answering = {}, versions = {}, last_generation = 0, holders = {}, newest = 0, voters = {},
        ttl_s = math.huge,
    }
    for copy = 1, #COPIES do
        local version = number_in(replies[copy], "c")
        if replies[copy]:ok() then table.insert(view.answering, copy) end
        view.versions[copy] = version
        view.last_generation = math.max(view.last_generation, generation(version or 0))
        if is_value(version) then
            table.insert(view.holders, copy)
            -- Of two rival changes, the one that got further down the list is the winner.
            if generation(version) >= generation(view.newest) then view.newest = version end
        end
    end
    if #view.holders < 2 then
        if generation(view.newest) < view.last_generation then view.holders = {} end
        return view
    end
    local a, b, c = table.unpack(view.versions, 1, 3)
    view.current = ((a == b or a == c) and a) or (b == c and b) or view.newest
    for _, copy in ipairs(view.holders) do
        if view.versions[copy] == view.current then
            local ttl_s = number_in(replies[copy], "t")
            table.insert(view.voters, copy)
            view.size_bytes = number_in(replies[copy], "s")
            if ttl_s >= 0 then view.ttl_s = math.min(view.ttl_s, ttl_s) end
        end
    end
    return view
end

-- Probes every copy, and fails unless two answer. Any further questions follow on the same
-- connections, and their replies are returned after the view.
local function look(op, ...)
    local replies = ask_all(op, { { 1, probe(op) }, { 2, probe(op) }, { 3, probe(op) }, ... })
    local view = view_of(replies)
    if #view.answering < 2 then fail(replies[1]:ok() and replies[2] or replies[1]) end
    return view, table.unpack(replies, 4)
end

-- The protocol takes a number over 30 days for a date.
local function expiry_in(ttl_s)
    if ttl_s == math.huge then return 0 end
    return ttl_s <= 30 * 24 * 3600 and ttl_s or ttl_s + mcp.time_real_millis() // 1000
end

local function marker(op, of_generation, ttl_s)
    local version = MARKER | new_version(of_generation)
    return command(op, "ms", ("0 ME T%d E%d"):format(ttl_s, version), "\r\n")
end

-- Copies the current value to a copy that still has the version `old`.
local function overwrite(op, view, copy, old)
    local fetch = command(op, "mg", "v c f")
    local _, store = ask_for_value(op, view.voters[1], fetch, function(reply, value)
        local arguments = ("%d F%d T%d C%d E%d"):format(
            reply:vlen(), number_in(reply, "f"), expiry_in(view.ttl_s), old, view.current)
        return number_in(reply, "c") == view.current and command(op, "ms", arguments, value)
    end)
    -- A value that was cut short must not spoil a connection that other requests share.
    if store then ask_for_value(op, copy, store) end
end

-- Brings the current value to the copies that lack it or have an older one.
local function repair(op, view)
    if not SHOWS_VALUES and view.size_bytes > ONE_PACKET_BYTES then return end
    -- The copies expire up to a second apart, and must not keep each other alive.
    if view.ttl_s <= 2 then return end
    local current = view.current
    for _, copy in ipairs(view.answering) do
        if not view.versions[copy] then
            -- The copy may lack the key because a delete is under way. Either the second look sees
            -- that delete, or its sweep removes the placeholder and the value is refused.
            ask(op, copy, marker(op, 0, PLACEHOLDER_TTL_S))
            view = look(op)
            if view.current ~= current or view.ttl_s <= 2 then return end
            break
        end
    end
    for copy, old in pairs(view.versions) do
        if old ~= current and generation(old) <= generation(current) then
            overwrite(op, view, copy, old)
        end
    end
end

-- Whether two copies agree and the third has fallen behind. A value of the generation before does
-- not count, since the last change may be on its way there.
local function needs_repair(view)
    if #view.voters < 2 then return false end
    for _, copy in ipairs(view.answering) do
        local version = view.versions[copy]
        if not is_value(version) or generation(version) + 1 < generation(view.current) then
            return true
        end
    end
    return false
end

-- Follows a delete. Removes the placeholders, and whatever a repair has put back since `before` was
-- seen. It spares other versions, as a new owner may already hold a lock that was just released.
local function sweep(op, before)
    local deleted, view = {}, nil
    for _, version in pairs(before.versions) do deleted[version] = true end
    -- A placeholder can become the value between a look and its removal.
    for _ = 1, 3 do
        local questions = {}
        view = look(op)
        for copy, version in pairs(view.versions) do
            if deleted[version] or not is_value(version) and generation(version) == 0 then
                table.insert(questions, { copy, command(op, "md", "C" .. version) })
            end
        end
        if #questions == 0 then break end
        ask_all(op, questions)
    end
    -- A copy that missed the delete would otherwise block `add` until its value expires.
    if next(deleted) and math.min(#before.answering, #view.answering) < #COPIES then
        ask_each(op, view.answering, marker(op, before.last_generation + 1, TOMBSTONE_TTL_S))
    end
end

---------------------------------------------------------------------------------------------------
-- Replies

local TEXT_REPLIES = {
    ms = { HD = "STORED", NS = "NOT_STORED", EX = "EXISTS", NF = "NOT_FOUND" },
    md = { HD = "DELETED", NF = "NOT_FOUND" },
    ma = { NF = "NOT_FOUND" },
    touch = { HD = "TOUCHED", NF = "NOT_FOUND" },
}

-- The reply for a meta code, in the protocol that the client spoke.
local function outcome(op, code)
    if op.is_text then return TEXT_REPLIES[op.verb][code] .. "\r\n" end
    if op.flags.q and code == "EN" then return "" end
    local echoes = { O = op.flags.O, k = op.key .. (op.flags.b and " b" or "") }
    if op.verb == "ms" then echoes.c, echoes.s = 0, op.size_bytes end
    for _, flag in ipairs(op.forwarded) do
        local letter = flag:sub(1, 1)
        if echoes[letter] then code = code .. " " .. letter .. echoes[letter] end
    end
    return code .. "\r\n"
end

-- The reply to a change that was made, given a copy's reply to it.
local function success(op, reply)
    if op.is_text then return outcome(op, "HD") end
    return op.flags.q and "" or reply
end

---------------------------------------------------------------------------------------------------
-- Commands

-- The client's change as a meta command, with the proxy's own `conditions`.
local function change_command(op, conditions)
    local arguments = { op.size_bytes }
    for _, flag in ipairs(op.forwarded) do table.insert(arguments, flag) end
    table.insert(arguments, conditions)
    return command(op, op.verb, table.concat(arguments, " "), op.size_bytes and op.request)
end

-- Repairs the key if it needs that, and returns whether it did. Where repairs share a private
-- connection, reads leave the key for later rather than queue for it.
local function repair_in_passing(op, view)
    if not needs_repair(view) or not SHOWS_VALUES and QUEUES.repairs then return false end
    in_turn(op, "repairs", true, function() repair(op, view) end)
    return true
end

-- A touch repairs the key first, so that the third copy gets the new expiry too.
local function look_before_touch(op)
    local view = look(op)
    return repair_in_passing(op, view) and look(op) or view
end

local function touch_holders(op, view)
    ask_two_of(op, view.holders, command(op, "mg", "T" .. op.flags.T))
end

local function touch(op)
    local view = look_before_touch(op)
    if view.current then touch_holders(op, view) end
    return outcome(op, view.current and "HD" or "NF")
end

-- Only the proxy knows whether a text request is part of a multiget, so its own cache answers.
local function miss(op)
    return op.is_text and mcp.internal(op.request) or outcome(op, "EN")
end

-- The client's own request goes to one copy, between two probes that tell which version it read.
local function read(op)
    local source = math.random(#COPIES)
    if op.flags.T then
        source = look_before_touch(op).voters[1]
        if not source then return miss(op) end
    end
    while has_attempts_left(op) do
        local view, reply, after = look(op, { source, op.request }, { source, probe(op) })
        if not view.current then return miss(op) end
        -- The request's own expiry may have ended the item.
        local is_unchanged = number_in(after, "c") == view.current
            or op.flags.T and after:ok() and not after:hit()
        if view.versions[source] == view.current and is_unchanged then
            if op.flags.T then touch_holders(op, view) else repair_in_passing(op, view) end
            return reply
        end
        -- While changes pass down the list, the middle copy agrees with one of the others.
        source = view.versions[2] == view.current and 2 or view.voters[1]
    end
    fail(BUSY)
end

local function set(op)
    local view = look(op)
    local request = change_command(op, "E" .. fresh_version(view))
    return success(op, ask_two_of(op, view.answering, request)[1])
end

local function delete(op)
    local view = look(op)
    ask_two_of(op, view.answering, command(op, "md", ""))
    sweep(op, view)
    if not view.current then return outcome(op, "NF") end
    return op.flags.q and "" or outcome(op, "HD")
end

-- Sends a conditional change to one copy after another. Each copy accepts only one of two rivals,
-- so only one can get two copies, and the loser usually stops at the first with nothing written.
-- Returns the client's reply if two accepted. Otherwise returns nil, the copies that accepted, and
-- the error of a copy that may have.
local function vote(op, copies, request)
    local accepted, result, failure = {}, nil, nil
    for index, copy in ipairs(copies) do
        if #accepted + #copies - index + 1 < 2 then break end
        local reply, number
        if op.is_text and op.verb == "ma" and not result then
            reply, number = ask_for_value(op, copy, request, as_number)
        else
            reply = ask(op, copy, request)
        end
        if succeeded(reply) then
            table.insert(accepted, copy)
            result = result or number or success(op, reply)
        elseif not reply:ok() then
            failure = reply
            if reply:code() == mcp.MCMC_CODE_CLIENT_ERROR then break end
        elseif reply:code() ~= mcp.MCMC_CODE_NOT_FOUND then
            break
        end
    end
    if #accepted >= 2 then return result end
    return nil, accepted, failure
end

-- Stores a key that no copy holds. Returns nil if a rival came first.
local function create(op, view)
    -- These are markers, or a value that a tombstone covers.
    for copy, version in pairs(view.versions) do
        ask(op, copy, command(op, "md", "C" .. version))
    end
    local version = fresh_version(view)
    -- No item has the new version yet, so comparing with it lets `ma` do nothing but create.
    local condition = op.verb == "ma" and "C" .. version or "ME"
    local request = change_command(op, condition .. " E" .. version)
    local result, accepted, failure = vote(op, view.answering, request)
    if result then return result end
    -- Left behind, the one copy would be a lock that nobody holds.
    if accepted[1] then ask(op, accepted[1], command(op, "md", "C" .. version)) end
    if failure then fail(failure) end
    if accepted[1] and op.verb == "ma" then fail(IN_DOUBT) end
end

-- Changes the current value. Returns nil if a rival came first.
local function update(op, view)
    local copies = { table.unpack(view.voters) }
    for _, copy in ipairs(view.answering) do
        if view.versions[copy] ~= view.current then table.insert(copies, copy) end
    end
    local version = new_version(view.last_generation + 1)
    local request = change_command(op, ("C%d E%d"):format(view.current, version))
    local result, accepted, failure = vote(op, copies, request)
    if not result and (failure or accepted[1]) then fail(failure or IN_DOUBT) end
    if result and op.verb == "md" then sweep(op, view) end
    return result
end

-- The meta code with which one server would refuse the change, if the view is enough to tell.
local function refusal(op, view)
    if op.mode == "E" then return #view.holders > 0 and "NS" end
    if #view.holders == 0 and not op.flags.N then
        return op.verb == "ms" and not op.flags.C and "NS" or "NF"
    end
    return view.current and op.flags.C and tonumber(op.flags.C) ~= view.current and "EX"
end

-- Whether the copies have shown the same versions for too long. The time is kept in the key's
-- queue, so that the requests in it do not each wait again.
local function is_abandoned(queue, view)
    local versions = ("%s %s %s"):format(table.unpack(view.versions, 1, 3))
    if queue.versions ~= versions then
        queue.versions, queue.since_ms = versions, mcp.time_mono_millis()
    end
    return mcp.time_mono_millis() - queue.since_ms >= PATIENCE_MS
end

-- Serves every change that depends on what the key holds.
local function change_if(op, queue)
    local has_repaired, pause_s = false, 0.001
    while has_attempts_left(op) do
        local view, result = look(op), nil
        local code = refusal(op, view)
        if code then return outcome(op, code) end
        local is_settled = #view.voters >= 2 and view.newest == view.current
        if #view.holders == 0 then
            result = create(op, view)
        elseif is_settled or is_abandoned(queue, view) then
            if not view.current or has_repaired and #view.voters < 2 then fail(DISAGREED) end
            if not has_repaired and (#view.voters < 2 or needs_repair(view)) then
                has_repaired = true
                repair(op, view)
            end
            if #view.voters >= 2 then result = update(op, view) end
        end
        if result then return result end
        op.context:sleep(pause_s * (0.5 + math.random()))
        pause_s = math.min(pause_s * 1.3, PATIENCE_MS / 10000)
    end
    fail(BUSY)
end

---------------------------------------------------------------------------------------------------
-- Parsing
--
-- A text command becomes the meta command that means the same. The proxy checks every argument,
-- because it closes a shared connection on which a node answers CLIENT_ERROR.

local function unsigned(limit)
    return function(token)
        return token:find("^%d+$") and (#token < #limit or #token == #limit and token <= limit)
    end
end

local is_u64, is_i31 = unsigned("18446744073709551615"), unsigned("2147483647")

local function is_expiry(token)
    return is_i31((token:gsub("^%-", "")))
end

local TOKEN_CHECKS = {
    C = is_u64, D = is_u64, J = is_u64, F = unsigned("4294967295"), N = is_expiry, T = is_expiry,
    M = function(token) return #token == 1 end,
    O = function(token) return #token < 32 end,
}

-- The flags and modes that keep the copies alike.
local META_FLAGS = { mg = "bcCfhklOqstuvT", ms = "bcCFkMOqsT", md = "bCkOq", ma = "bcCDJkMNOqtTv" }
local META_MODES = { ms = "SERAP", ma = "I+D-" }

-- For each text command: its meta command, the flags that its arguments give (`#` is the value's
-- size), and the flags that it implies.
local TEXT_COMMANDS = {
    set = { "ms", "FT#" }, add = { "ms", "FT#", "ME" }, replace = { "ms", "FT#", "MR" },
    append = { "ms", "FT#", "MA" }, prepend = { "ms", "FT#", "MP" }, cas = { "ms", "FT#C" },
    incr = { "ma", "D", "v" }, decr = { "ma", "D", "v", "MD" },
    delete = { "md", "" }, touch = { "touch", "T" },
}

-- Sets the verb and the value's size, and returns the flags.
local function translate(op, words)
    local name = words[1]
    if name == "gat" or name == "gats" then
        op.verb, op.is_text = "mg", true
        return { "T" .. words[2] }
    elseif META_FLAGS[name] then
        op.verb, op.size_bytes = name, name == "ms" and words[3] or nil
        return { table.unpack(words, op.size_bytes and 4 or 3) }
    end
    local text = TEXT_COMMANDS[name] or fail(UNSUPPORTED)
    op.verb, op.is_text, op.noreply = text[1], true, #words > 2 and words[#words] == "noreply"
    local flags = { table.unpack(text, 3) }
    for index = 1, #text[2] do
        local letter, word = text[2]:sub(index, index), words[index + 2] or fail(BAD_FORMAT)
        if letter == "#" then op.size_bytes = word else table.insert(flags, letter .. word) end
    end
    return flags
end

local function parse(op)
    local number = op.request:command()
    if number == mcp.CMD_GET or number == mcp.CMD_GETS then
        op.verb, op.is_text = "mg", true
    else
        for _, flag in ipairs(translate(op, words_of(op))) do
            local letter, token = flag:sub(1, 1), flag:sub(2)
            if not op.is_text and not META_FLAGS[op.verb]:find(letter, 1, true) then
                fail(UNSUPPORTED)
            end
            local check = TOKEN_CHECKS[letter]
            if op.flags[letter] or not (check and check(token) or not check and token == "") then
                fail(BAD_FORMAT)
            end
            op.flags[letter] = token
            -- The proxy itself acts on the others.
            local is_own = ("bCq"):find(letter, 1, true) or flag:find("^M[SER]$")
            if not is_own then table.insert(op.forwarded, flag) end
        end
    end
    op.mode = op.flags.M
    if op.mode and not META_MODES[op.verb]:find(op.mode, 1, true) then fail(BAD_FORMAT) end
    if op.size_bytes and not is_i31(op.size_bytes) then fail(BAD_FORMAT) end
    if #op.key > 250 then fail(BAD_FORMAT) end
    if op.flags.b and not (#op.key % 4 == 0 and op.key:find("^[%w+/]+=?=?$")) then
        fail(BAD_FORMAT)
    end
end

---------------------------------------------------------------------------------------------------
-- Routes

local function dispatch(op)
    if op.verb == "mg" then return read(op) end
    if op.verb == "touch" then return touch(op) end
    if op.verb == "md" and not op.flags.C then return delete(op) end
    if op.verb == "ms" and not op.flags.C and (op.mode or "S") == "S" then return set(op) end
    -- Rivals on one thread take turns here, which is cheaper than colliding on the nodes.
    return in_turn(op, "key " .. op.key, false, change_if)
end

-- The proxy starts a connection's pipelined requests all at once, so their order is kept here.
local function parse_and_dispatch(op)
    parse(op)
    return in_turn(op, op.context:cfd(), op.verb == "mg" and not op.flags.T, dispatch)
end

local function serve(context, handles, request)
    local op = {
        context = context, handles = handles, limit = #handles[1], sent = { 0, 0, 0, 0, 0, 0 },
        request = request, key = request:key(), flags = {}, forwarded = {}, built = {},
    }
    local is_done, result = pcall(parse_and_dispatch, op)
    -- Lua's collector does not know how large the values in these are, and would be late.
    for _, built in ipairs(op.built) do built:__gc() end
    if not is_done then result = type(result) == "table" and result.reply or error(result, 0) end
    return op.noreply and "" or result
end

local function route(name, pools, requests)
    local generator, handles = mcp.funcgen_new(), {}
    for index = 1, SHOWS_VALUES and #COPIES or #pools do
        handles[index] = {}
        for count = 1, requests do handles[index][count] = generator:new_handle(pools[index]) end
    end
    generator:ready({
        n = name,
        f = function(context)
            if not SHOWS_VALUES then show_errors(context, handles) end
            return function(request) return serve(context, handles, request) end
        end,
    })
    return generator
end

-- Pools 1 to 3 are the copies, and pools 4 to 6 are the private connections to them.
function mcp_config_pools()
    assert(#COPIES == 3, "COPIES must list three copies")
    mcp.backend_connect_timeout(TIMEOUT_S)
    mcp.backend_read_timeout(TIMEOUT_S)
    mcp.backend_retry_waittime(1)
    mcp.backend_failure_limit(1)
    mcp.tcp_keepalive(true)
    local pools = {}
    for _, suffix in ipairs({ "", "/private" }) do
        for _, addresses in ipairs(COPIES) do
            local nodes = {}
            for index, address in ipairs(addresses) do
                nodes[index] = mcp.backend(address .. suffix, address:match("^%[?(.-)%]?:(%d+)$"))
            end
            table.insert(pools, mcp.pool(nodes))
        end
    end
    return pools
end

function mcp_config_routes(pools)
    mcp.attach(mcp.CMD_ANY_STORAGE, route("conditional", pools, CONDITIONAL_REQUESTS))
    local plain = route("plain", pools, PLAIN_REQUESTS)
    for _, name in ipairs({ "GET", "GETS", "GAT", "GATS", "MG", "SET", "DELETE", "TOUCH" }) do
        mcp.attach(mcp["CMD_" .. name], plain)
    end
end
