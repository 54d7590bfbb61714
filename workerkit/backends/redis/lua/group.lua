-- Follows queue.lua, which maps the keys, in every script but send.lua.
--
-- A group gets an entry from the stream once, and its pending list is that first lease. A message
-- that has to come again becomes a copy in the group's own keys. So an ID that is pending is held
-- by its first receipt, no other group sees a retry, and no delay holds up trimming.
--
-- A receipt is the ID for a first delivery, and "COPY TOKEN" for any other. A consumer is named
-- "workerkit:ROLE:OWNER:LEASE:ERA", which lets anyone tell when its entries are overdue. A token is
-- such a name and a serial number.
--
-- An ID can be delivered again after a failover, or in a group or stream that was made again. So
-- its receipt is good only for the owner that it is pending for, and only in that era: see take.lua.

local group, name = ARGV[1], ARGV[2]
local FRESH = '0,0,0,0,0,0,0'

local function parse(consumer)
  local role, owner, lease, era = consumer:match('^workerkit:(%a+):(%x+):(%d+):(%d+)')
  return role, owner, tonumber(lease), tonumber(era)
end
local role, owner, lease, era = parse(name)

local function is_mine(consumer)
  local _, its_owner, _, its_era = parse(consumer)
  return its_owner == owner and its_era == era
end

local function precedes(a, b)
  local a_ms, a_sequence = a:match('(%d+)-(%d+)')
  local b_ms, b_sequence = b:match('(%d+)-(%d+)')
  if a_ms == b_ms then a, b = a_sequence, b_sequence else a, b = a_ms, b_ms end
  return #a < #b or (#a == #b and a < b)
end

local function records(rows)
  for i, row in ipairs(rows) do
    local record = {}
    for j = 1, #row, 2 do record[row[j]] = row[j + 1] end
    rows[i] = record
  end
  return rows
end

local function find_group()
  if call('EXISTS', stream) == 0 then return end
  for _, found in ipairs(records(call('XINFO', 'GROUPS', stream))) do
    if found.name == group then return found end
  end
end

local function consumers()
  return records(call('XINFO', 'CONSUMERS', stream, group))
end

-- Redis holds a script to `maxmemory` only until its first write. Draining a full server is what
-- frees it, so those scripts start with a write that is always allowed.
local function ignore_memory_limit()
  call('HDEL', meta, '')
end

-- No first lease ends before `check_at`, so nobody searches the pending list until then.
local check_at = tonumber(call('HGET', control, 'check_at')) or 0

local function check_by(moment)
  if moment < check_at then
    check_at = moment
    call('HSET', control, 'check_at', moment)
    ring()
  end
end

local function pending(...)
  -- An error means that the group is gone, and its leases with it.
  local reply = redis.pcall('XPENDING', stream, group, ...)
  if reply.err and not reply.err:find('NOGROUP') then error(reply) end
  return reply
end

-- Only a poller's lease is over as soon as its time is.
local function in_time(row, its_lease)
  return role ~= 'poll' or row[3] <= its_lease
end

-- The fence. Returns the ID or copy if the receipt is still good, and whether it is a copy.
local function held(receipt)
  local copy, token = receipt:match('^(%S+) (.+)')
  if copy then
    if call('HGET', holders, copy) ~= token then return end
    if role == 'poll' and tonumber(call('ZSCORE', leases, copy)) <= now then return end
    return copy, true
  end
  local found = pending(receipt, receipt, 1)[1]
  if not found or not is_mine(found[2]) then return end
  if not in_time(found, select(3, parse(found[2]))) then return end
  return receipt, false
end

-- A call costs more than the work of most commands. Given commands as {name, key[, group]}, this
-- returns a function that gathers arguments for them, and one that runs each on all those.
local function gathered(...)
  local commands, arguments, n = { ... }, {}, 0
  local function flush()
    if n == 0 then return end
    for _, head in ipairs(commands) do
      if head[3] then
        call(head[1], head[2], head[3], unpack(arguments, 1, n))
      else
        call(head[1], head[2], unpack(arguments, 1, n))
      end
    end
    n = 0
  end
  return function(first, second)
    n = n + 1
    arguments[n] = first
    if second then
      n = n + 1
      arguments[n] = second
    end
    if n >= 2000 then flush() end -- `unpack` fails near 8,000
  end, flush
end

-- Copies sort as their IDs do, since each number comes after a letter for its length. The serial
-- number tells apart entries of a stream that was deleted and made again.
local function store_copy(id, packed)
  local ms, sequence = id:match('(%d+)-(%d+)')
  local copy = string.format('%c%s%c%s.%d', 64 + #ms, ms, 64 + #sequence, sequence,
    call('HINCRBY', meta, 'serial', 1))
  call('HSET', entries, copy, packed)
  return copy
end

local unlease_copy, flush_copy_leases = gathered({ 'ZREM', leases }, { 'HDEL', holders })
local unlease_entry, flush_entry_leases = gathered({ 'XACK', stream, group })

local function flush_leases()
  flush_copy_leases()
  flush_entry_leases()
end

-- With `later`, not before `flush_leases`.
local function end_lease(key, is_copy, later)
  if is_copy then unlease_copy(key) else unlease_entry(key) end
  if not later then flush_leases() end
end

-- The state of a message that comes back unsettled. `loser` is the role that lost it, if any did.
local function state_after(key, is_copy, loser)
  local state = is_copy and call('HGET', states, key) or FRESH .. ' '
  local counts, lost, deaths, abandoned, rest = state:match('^(%d+,%d+),(%d+),(%d+),(%d+),%d(.*)')
  local was_alone = call('SREM', alone, key)
  if loser == 'poll' then
    abandoned = abandoned + 1
  elseif loser then
    lost, deaths = lost + 1, deaths + was_alone
  end
  return table.concat({ counts, lost, deaths, abandoned, '1' .. rest }, ',')
end

-- These two put a lost message at the head of the queue.
local function reclaim_copy(copy)
  local loser = parse(call('HGET', holders, copy) or '') or 'worker'
  call('HSET', states, copy, state_after(copy, true, loser))
  call('ZADD', due, 0, copy)
  end_lease(copy, true)
end

local function reclaim_entry(id, entry, loser)
  local state = state_after(id, false, loser)
  if entry then
    local copy = store_copy(id, cmsgpack.pack(entry))
    call('HSET', states, copy, state)
    call('ZADD', due, 0, copy)
  end
  end_lease(id, false)
end

-- Ends every lease of the consumers that `chosen(role, owner)` picks, and removes them.
local function evict(chosen)
  for _, consumer in ipairs(find_group() and consumers() or {}) do
    if chosen(parse(consumer.name)) then
      local loser = parse(consumer.name)
      for _, row in ipairs(call('XPENDING', stream, group, '-', '+', consumer.pending + 1,
        consumer.name)) do
        reclaim_entry(row[1], call('XRANGE', stream, row[1], row[1])[1], loser)
      end
      call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
    end
  end
  local tokens = call('HGETALL', holders)
  for i = 1, #tokens, 2 do
    if chosen(parse(tokens[i + 1])) then reclaim_copy(tokens[i]) end
  end
end
