-- Settles the messages that are still held, then trims the stream. Keys: see queue.lua.
-- ARGV: group, consumer, trim ('yes', 'no' or 'ours'), N, how many of those to accept, N receipts,
-- and for each of the rest: action, two values, F, F fields. The fields come from the client, since
-- someone may have deleted the entry. Returns the positions, from 0, of those not held.
--
--   'return'   state, delay
--   'bury'     annotations, death
--   'release'  '', ''

local total, accepted = tonumber(ARGV[4]), tonumber(ARGV[5])
local soonest = math.huge

local function remove(key)
  end_lease(key)
  if is_copy(key) then
    gather(removals, 'HDEL', entries, key)
    gather(removals, 'HDEL', states, key)
  end
end

local function move(key, action, first, second, fields)
  local packed = not is_copy(key) and cmsgpack.pack({ key, fields })
  if action == 'bury' then
    packed = packed or call('HGET', entries, key)
    call('XADD', dead, '*', 'entry', packed, 'annotations', first, 'death', second)
    return remove(key)
  end
  local state, at = first, 0
  if action == 'release' then
    state = state_after(key)
  else
    at = after(tonumber(second))
  end
  make_due(packed and store_copy(key, packed) or key, state, at)
  end_lease(key)
  soonest = math.min(soonest, at)
end

local function oldest_unsettled(found)
  if found.pending > 0 then return call('XPENDING', stream, found.name, '-', '+', 1)[1][1] end
  local ms, sequence = found['last-delivered-id']:match('(%d+)-(%d+)')
  -- Lua cannot count in numbers of more digits; the last entry then stays until the next one.
  return ms .. '-' .. (#sequence < 14 and sequence + 1 or sequence)
end

local function trim()
  if call('EXISTS', stream) == 0 then return end
  local floor
  for _, found in ipairs(records(call('XINFO', 'GROUPS', stream))) do
    local id = oldest_unsettled(found)
    if not floor or precedes(id, floor) then floor = id end
  end
  if not floor then return end
  call('ZREMRANGEBYSCORE', large, '-inf', floor:match('%d+'))
  if ARGV[3] == 'yes' or (ARGV[3] == 'ours' and made) then call('XTRIM', stream, 'MINID', floor) end
end

ignore_memory_limit()
local any_alone = call('EXISTS', alone) == 1
local expected = total > accepted and first_score(due)
local keys, stale, done = held(5, total), {}, {}
local at = 6 + total -- the next action
for position = 1, total do
  local key, field_count = keys[position], position > accepted and tonumber(ARGV[at + 3])
  if key and not done[key] then
    done[key] = true -- a message may be here twice
    if field_count then
      local fields = {}
      for i = 1, field_count do fields[i] = ARGV[at + 3 + i] end
      move(key, ARGV[at], ARGV[at + 1], ARGV[at + 2], fields)
    else
      remove(key)
    end
    if any_alone then gather(removals, 'SREM', alone, key) end
  else
    stale[#stale + 1] = position - 1
  end
  if field_count then at = at + 4 + field_count end
end
flush()
if expected and soonest < expected then ring() end

trim()
return stale
