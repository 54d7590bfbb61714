-- Makes the stream and the group if they are missing. Keys: see queue.lua.
-- ARGV: group, consumer, where a new group starts. Returns the last ID given to the group.

ignore_memory_limit()
local existed = stamp()
if not find_group() then
  -- Its groups went with the stream that workerkit made, so this one may be someone else's.
  if existed and call('HGET', meta, 'grouped') and #call('XINFO', 'GROUPS', stream) == 0 then
    call('HDEL', meta, 'made')
  end
  call('XGROUP', 'CREATE', stream, group, ARGV[3], 'MKSTREAM')
end
call('HSET', meta, 'grouped', 1)
return find_group()['last-delivered-id']
