-- Tells what bears on trimming, writing nothing. Keys: see queue.lua.
-- ARGV: group, consumer. Returns {whether workerkit made the stream or will, the other groups
-- that have entries to settle and no consumer seen in the last ten minutes}.

if call('EXISTS', stream) == 0 then return { 1, {} } end
local absent = {}
for _, found in ipairs(records(call('XINFO', 'GROUPS', stream))) do
  local unread = call('XRANGE', stream, '(' .. found['last-delivered-id'], '+', 'COUNT', 1)[1]
  if found.name ~= group and (unread or found.pending > 0) then
    local seen = false
    for _, consumer in ipairs(records(call('XINFO', 'CONSUMERS', stream, found.name))) do
      seen = seen or consumer.idle < 600000
    end
    if not seen then absent[#absent + 1] = found.name end
  end
end
return { made and 1 or 0, absent }
